"""Running the test suites on other DeepSpeed releases and pinned stacks. See docs/development.md."""
