"""What a command asks for, once the dataset's stored settings are taken into account."""
