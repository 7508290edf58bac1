"""Who hears of what: personal settings, and the watchers and deputies of runs."""
