"""Each op's eager definition, through which autograd can see."""

from edgellm.ops.schema import BY_OVERLOAD

DEFINITIONS = {overload: schema.definition for overload, schema in BY_OVERLOAD.items()}
