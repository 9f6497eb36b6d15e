"""One module for each subcommand. None of this is public."""
