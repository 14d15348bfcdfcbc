"""What every other package uses: errors, the wire format, arrays, seeds and files."""
