"""Reading, writing and printing: files, archives, the Hub's client and the terminal. Nothing here knows of runs."""
