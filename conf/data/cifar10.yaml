name: cifar10
root: null  # downloaded unless given
size: 32
