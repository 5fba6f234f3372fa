"""The doors: admission, then a folder for each protocol, which only translates."""
