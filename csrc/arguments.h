// Reads tensors through DLPack, and refuses any whose dtype, shape or layout would lead a kernel outside its memory.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>

#include "tensor.h"

namespace statm {

// Takes the tensors of a tuple in order. None stands for an absent tensor.
class Arguments {
 public:
  static constexpr Index kAny = -1;
  using Shape = std::initializer_list<Index>;

  explicit Arguments(const pybind11::tuple& tensors, bool float32_only = false)
      : tensors_(tensors), seen_floats_(float32_only) {}

  // DLPack's exchange API describes a tensor without allocating, at a tenth of the cost of a capsule.
  static void connect(const pybind11::object& tensor_type) {
    const auto* api = tensor_type.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>().get_pointer<Exchange>();
    while (api && api->major_version != 1) {
      api = api->earlier;
    }
    if (!api || !api->describe) {
      throw pybind11::import_error("this torch does not offer version 1 of DLPack");
    }
    describe_ = api->describe;
    tensor_type_ = reinterpret_cast<PyTypeObject*>(tensor_type.ptr());
  }

  // The floating-point tensors of a call share the dtype of the first.
  // With `wanted` false, the tensor must be None.
  Tensor floats(const char* name, Shape shape, bool wanted = true) {
    Tensor tensor = next(name, shape);
    if (tensor.present != wanted) {
      fail(name, wanted ? "is missing" : "was not expected");
    }
    return same_floats(name, tensor);
  }
  Tensor optional_floats(const char* name, Shape shape) { return same_floats(name, next(name, shape)); }

  // As `floats`, and contiguous.
  Tensor dense(const char* name, Shape shape, bool wanted = true) {
    return expect_dense(name, floats(name, shape, wanted));
  }
  Tensor optional_dense(const char* name, Shape shape) { return expect_dense(name, optional_floats(name, shape)); }

  // A contiguous tensor with a dtype of its own.
  Tensor required(const char* name, Shape shape, Dtype dtype, bool wanted = true) {
    Tensor tensor = optional(name, shape, {dtype});
    if (tensor.present != wanted) {
      fail(name, wanted ? "is missing" : "was not expected");
    }
    return expect_dense(name, tensor);
  }

  Tensor optional(const char* name, Shape shape, std::initializer_list<Dtype> dtypes) {
    Tensor tensor = next(name, shape);
    for (Dtype dtype : dtypes) {
      if (!tensor || tensor.dtype == dtype) {
        return tensor;
      }
    }
    fail(name, "has the wrong dtype");
  }

  // Reads the seed, which is None without dropout.
  Dropout dropout(std::uint32_t threshold, float keep_scale) {
    const Tensor seed = optional("seed", {2}, {Dtype::Int64});
    if (!seed) {
      return {};
    }
    const auto* words = static_cast<const std::int64_t*>(seed.data);
    return {.active = true,
            .seed = {std::uint32_t(words[0]), std::uint32_t(words[1])},
            .threshold = threshold,
            .keep_scale = keep_scale};
  }

  [[noreturn]] static void fail(const char* name, const char* problem) {
    throw pybind11::value_error(std::string(name) + " " + problem);
  }

 private:
  // DLPack's DLTensor.
  struct Packed {
    void* data;
    std::int32_t device_type, device_id, ndim;
    std::uint8_t type_code, type_bits;
    std::uint16_t lanes;
    const Index *shape, *strides;
    std::uint64_t byte_offset;
  };

  // The start of DLPack's DLPackExchangeAPI.
  struct Exchange {
    std::uint32_t major_version, minor_version;
    const Exchange* earlier;
    void* managed_tensor_functions[3];
    int (*describe)(void* tensor, Packed* out);
  };

  static inline decltype(Exchange::describe) describe_;
  static inline PyTypeObject* tensor_type_;

  Tensor next(const char* name, Shape shape) {
    if (position_ >= tensors_.size()) {
      fail(name, "is missing");
    }
    PyObject* object = PyTuple_GET_ITEM(tensors_.ptr(), position_++);
    if (object == Py_None) {
      return {};
    }
    if (!PyObject_TypeCheck(object, tensor_type_)) {
      fail(name, "is not a tensor");
    }
    Packed packed;
    if (describe_(object, &packed)) {
      throw pybind11::error_already_set();
    }
    constexpr int kCpu = 1;
    constexpr int kPinned = 3;
    if (packed.device_type != kCpu && packed.device_type != kPinned) {
      fail(name, "is not on the CPU");
    }
    if (packed.ndim != int(shape.size())) {
      fail(name, "has the wrong number of axes");
    }

    Tensor tensor{.present = true,
                  .data = static_cast<char*>(packed.data) + packed.byte_offset,
                  .dtype = dtype_of(name, packed),
                  .ndim = packed.ndim};
    Index elements = 1;
    for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
      const Index size = tensor.shape[axis] = packed.shape[axis];
      const Index wanted = shape.begin()[axis];
      if (wanted != kAny && size != wanted) {
        fail(name, "has the wrong shape");
      }
      tensor.stride[axis] = packed.strides ? packed.strides[axis] : elements;
      if (size <= 1) {
        tensor.stride[axis] = elements;  // it is arbitrary, and kernels may assume the usual one
      }
      elements *= size;
    }
    const int last = tensor.ndim - 1;
    if (elements && tensor.shape[last] > 1 && tensor.stride[last] != 1) {
      fail(name, "must have a last stride of 1");
    }
    if (elements && !packed.data) {
      fail(name, "has no memory");
    }
    return tensor;
  }

  static Dtype dtype_of(const char* name, const Packed& packed) {
    constexpr int kInt = 0 << 8;
    constexpr int kFloat = 2 << 8;
    constexpr int kBFloat = 4 << 8;
    constexpr int kBool = 6 << 8;
    switch (packed.lanes == 1 ? packed.type_code << 8 | packed.type_bits : -1) {
      case kFloat | 32:
        return Dtype::Float32;
      case kFloat | 16:
        return Dtype::Float16;
      case kBFloat | 16:
        return Dtype::BFloat16;
      case kInt | 64:
        return Dtype::Int64;
      case kInt | 32:
        return Dtype::Int32;
      case kBool | 8:
        return Dtype::Bool;
      default:
        fail(name, "has the wrong dtype");
    }
  }

  static Tensor expect_dense(const char* name, const Tensor& tensor) {
    Index dense = 1;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      dense *= tensor.shape[axis];
    }
    for (int axis = 0; dense && axis < tensor.ndim; ++axis) {
      dense /= tensor.shape[axis];
      if (tensor.shape[axis] > 1 && tensor.stride[axis] != dense) {
        fail(name, "must be contiguous");
      }
    }
    return tensor;
  }

  Tensor same_floats(const char* name, const Tensor& tensor) {
    if (!tensor) {
      return tensor;
    }
    if (tensor.dtype > Dtype::BFloat16 || (seen_floats_ && tensor.dtype != floats_)) {
      fail(name, "has the wrong dtype");
    }
    seen_floats_ = true;
    floats_ = tensor.dtype;
    return tensor;
  }

  const pybind11::tuple& tensors_;
  std::size_t position_ = 0;
  bool seen_floats_;
  Dtype floats_ = Dtype::Float32;
};

}  // namespace statm
