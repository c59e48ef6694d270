"""TensorRT's layers. Each is a node of the ONNX model, which a script may look at, or keep in fp32."""

from typing import Any

from ingot.tensorrt._base import Closed, Enumeration
from ingot.tensorrt._types import DataType


class LayerType(Enumeration):
    CONVOLUTION = 0
    CAST = 1
    ACTIVATION = 2
    POOLING = 3
    LRN = 4
    SCALE = 5
    SOFTMAX = 6
    DECONVOLUTION = 7
    CONCATENATION = 8
    ELEMENTWISE = 9
    PLUGIN = 10
    UNARY = 11
    PADDING = 12
    SHUFFLE = 13
    REDUCE = 14
    TOPK = 15
    GATHER = 16
    MATRIX_MULTIPLY = 17
    CONSTANT = 19
    IDENTITY = 20
    SLICE = 22
    SHAPE = 23
    PARAMETRIC_RELU = 24
    RESIZE = 25
    SELECT = 30
    FILL = 31
    QUANTIZE = 32
    DEQUANTIZE = 33
    SCATTER = 37
    EINSUM = 38
    GRID_SAMPLE = 42
    NMS = 43
    NORMALIZATION = 45


_OPERATORS = {
    LayerType.CONVOLUTION: "Conv",
    LayerType.CAST: "Cast CastLike",
    LayerType.ACTIVATION: "Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Sigmoid Softplus Softsign Tanh",
    LayerType.POOLING: "AveragePool MaxPool",
    LayerType.LRN: "LRN",
    LayerType.SCALE: "BatchNormalization",
    LayerType.SOFTMAX: "LogSoftmax Softmax",
    LayerType.DECONVOLUTION: "ConvTranspose",
    LayerType.CONCATENATION: "Concat",
    LayerType.ELEMENTWISE: "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Xor",
    LayerType.UNARY: "Abs Ceil Cos Erf Exp Floor Log Neg Not Reciprocal Round Sign Sin Sqrt Tan",
    LayerType.SHUFFLE: "DepthToSpace Flatten Reshape SpaceToDepth Squeeze Transpose Unsqueeze",
    LayerType.REDUCE: "GlobalAveragePool GlobalMaxPool ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    LayerType.TOPK: "ArgMax ArgMin TopK",
    LayerType.GATHER: "Gather GatherElements GatherND",
    LayerType.MATRIX_MULTIPLY: "Gemm MatMul",
    LayerType.CONSTANT: "Constant",
    LayerType.IDENTITY: "Dropout Identity",
    LayerType.SLICE: "Expand Pad Slice Split Tile",
    LayerType.SHAPE: "Shape",
    LayerType.PARAMETRIC_RELU: "PRelu",
    LayerType.RESIZE: "Resize Upsample",
    LayerType.SELECT: "Where",
    LayerType.FILL: "ConstantOfShape RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range",
    LayerType.QUANTIZE: "QuantizeLinear",
    LayerType.DEQUANTIZE: "DequantizeLinear",
    LayerType.SCATTER: "ScatterElements ScatterND",
    LayerType.EINSUM: "Einsum",
    LayerType.GRID_SAMPLE: "GridSample",
    LayerType.NMS: "NonMaxSuppression",
    LayerType.NORMALIZATION: "GroupNormalization InstanceNormalization LayerNormalization RMSNormalization",
}
_TYPES = {operator: kind for kind, operators in _OPERATORS.items() for operator in operators.split()}


class ILayer(Closed):
    """Asking for float32, as its precision or as an output's type, keeps it in fp32. A 16-bit precision keeps it from
    8 bits. Other types are only hints.
    """

    def __init__(self, node: dict[str, Any]) -> None:
        self._node = node
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}

    @property
    def name(self) -> str:
        return str(self._node["name"])

    @property
    def type(self) -> LayerType:
        """PLUGIN for an operator that is no single kind of layer."""
        return _TYPES.get(self._node["operator"], LayerType.PLUGIN)

    @property
    def num_outputs(self) -> int:
        return len(self._node["outputs"])

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, precision: DataType) -> None:
        self._precision = precision

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._output_types[index] = dtype

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index, DataType.FLOAT)

    def _keeps_half(self) -> bool:
        return self._precision in (DataType.HALF, DataType.BF16)

    def _keeps_fp32(self) -> bool:
        return DataType.FLOAT in (self._precision, *self._output_types.values())
