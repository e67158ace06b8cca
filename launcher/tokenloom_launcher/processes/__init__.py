"""The launcher's children: which there are, how they start and report, and how they are restarted."""
