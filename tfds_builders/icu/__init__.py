"""The engine of the MIMIC datasets: two databases, two tasks and two configs."""
