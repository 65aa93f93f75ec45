"""The test problems of Demon (Chen et al.) and of Wilson et al., for any Keras optimizer.

    problem = model_zoo.get("mnist-vae")
    splits = problem.load()
    model = problem.build("adam", splits)
    model.fit(*splits.train, batch_size=problem.batch_size, shuffle=problem.shuffle)
    problem.evaluate(model, splits.test)

Importing this package imports neither Keras nor TensorFlow.
"""

from model_zoo.catalog import get, load_model, names
from model_zoo.problem import Problem
from model_zoo.splits import DataError, Split, Splits

__all__ = ["DataError", "Problem", "Split", "Splits", "get", "load_model", "names"]
