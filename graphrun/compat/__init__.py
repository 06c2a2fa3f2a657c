"""Other runtimes' interfaces, so that programs written for them run on graphrun."""
