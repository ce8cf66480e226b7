"""The one place that reads users' files, in whichever form they were saved."""
