"""The default kernel imports this before the machine is saved, so no sandbox waits for it."""

import numpy
import pandas
from IPython.display import display
from matplotlib import pyplot

_table = pandas.DataFrame({"y": numpy.random.random(2)})
display(_table)
_table.plot()
pyplot.show()
