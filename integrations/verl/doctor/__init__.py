"""Finds what would stop or spoil a verl job, with no GPU and no Ray. See docs/doctor.md."""
