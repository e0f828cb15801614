"""What every layer needs: inputs, checks, faults, pytrees and loops."""
