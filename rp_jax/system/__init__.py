"""The machine: files, the terminal, memory and disk, devices and hosts."""
