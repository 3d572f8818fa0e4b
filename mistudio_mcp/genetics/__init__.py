"""The six criteria from genetics, and the screen that finds components to test. They move no rung."""
