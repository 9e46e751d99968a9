"""llguidance, in a process of its own, where no constraint can crash or exhaust the caller's."""
