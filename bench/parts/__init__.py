"""The parts of the benchmark. run.py lists their functions."""
