name: fashion_mnist
root: null  # downloaded unless given
size: 28
