"""Shows where a call's time and memory go, by source line: to `shapescript.profile`, `torch.profiler` and `perf`."""
