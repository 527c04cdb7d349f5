"""Pipeline parallelism: where the stages begin, where their weights lie, and how they run."""
