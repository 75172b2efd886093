"""The values of the enumerated options. The command line imports these before any large library."""

from typing import Literal

Method = Literal["priced", "classical", "round", "tables"]
Activation = Literal["keep", "threshold"]
Effort = Literal["low", "normal", "high"]
Output = Literal["class", "scores", "error"]
Task = Literal["classify", "regress"]
