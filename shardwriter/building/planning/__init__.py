"""What a build will do, worked out before it writes anything."""
