"""The analysis of a live capture. `watcher.Watcher` runs it, and `updates` has what it gives."""
