"""What fitted Q-iteration and the deep agents share. Importing the package loads no torch."""
