"""The table that the families fill."""

from graphrun.importers.table import OpTable

tf_op = OpTable("TensorFlow")

# The numbers of the DataTypes that are some attribute's default.
DT_FLOAT, DT_INT32, DT_INT64 = 1, 3, 9
