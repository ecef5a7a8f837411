"""Where the pipeline runs: in this process, or on Ray."""
