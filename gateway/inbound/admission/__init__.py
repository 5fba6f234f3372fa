"""What every request passes, whatever its protocol: origin, caller, rate and size."""
