"""Reading a stored run: `Record`, and the short summary that tables of runs show."""
