"""What the destination already holds, and the bookkeeping that says so."""
