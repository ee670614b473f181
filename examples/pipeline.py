"""From a fitted pyRiemann pipeline to a robustness report, on real EMG covariances. Needs `pip install pyriemann`."""

from pyriemann.tangentspace import TangentSpace
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import geoattack as ga

data = ga.data.emg()
pipeline = make_pipeline(TangentSpace(), LogisticRegression()).fit(data.x_train.numpy(), data.y_train.numpy())
print(ga.evaluate(pipeline, data.x_test, data.y_test, eps=[0.25, 0.5, 1], norm="airm", classes=data.classes))
