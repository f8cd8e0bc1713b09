"""The `kvrelay` command. Its flags are public; these modules are internal."""
