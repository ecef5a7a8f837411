"""From the sources of a command to the inputs of a build."""
