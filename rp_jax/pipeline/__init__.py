"""From a config to a workdir: the run, its model file, its evaluation and its report."""
