"""Find the first real error in a job's logs."""
