"""The data sets that go by name."""

DATASETS: dict[str, str] = {
    "digits": "scikit-learn's handwritten digits: 1,400 for training and 397 for the test, no download",
    "cifar10": "CIFAR-10: 50,000 training and 10,000 test photos in 10 classes, downloaded once",
    "cifar100": "CIFAR-100: 50,000 training and 10,000 test photos in 100 classes, downloaded once",
}
