# Any class or function, also from a file in the working folder.
_target_: ???
weights: null
