# Any function or class that gives distill.data.Splits, or one data set.
_target_: ???
