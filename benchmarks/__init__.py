"""Speed and memory, each as a ratio to a peer within one run. See docs/performance.md."""
