"""The benchmark and the soak. Both drive the real `plugsup serve`."""
