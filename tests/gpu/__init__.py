"""What only a real GPU can show, and the program behind `make test-gpu`."""
