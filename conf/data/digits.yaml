name: digits
size: 16
