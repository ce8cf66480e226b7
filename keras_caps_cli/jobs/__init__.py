"""One module a job, each with `add_flags(parser)` and `run(flags)`."""
