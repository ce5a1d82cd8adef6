#include "runtime/binding.h"

#include <new>
#include <vector>

namespace njt {
namespace {

std::vector<PyMethodDef>& methods() {
  static std::vector<PyMethodDef> table(1);  // Ends with an empty entry.
  return table;
}

int64_t to_integer(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

}  // namespace

PyObject* Arguments::next() {
  require(position_ < count_, "expected more than ", count_, " arguments");
  return items_[position_++];
}

void Arguments::finish() const {
  require(position_ == count_, "expected ", position_, " arguments, got ", count_);
}

int64_t Arguments::integer() { return to_integer(next()); }

int64_t Arguments::item_bytes() {
  const int64_t bytes = integer();
  require(bytes > 0 && 16 % bytes == 0, "elements must have 1, 2, 4, 8 or 16 bytes");
  return bytes;
}

double Arguments::real() {
  const double value = PyFloat_AsDouble(next());
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

bool Arguments::flag() {
  const int value = PyObject_IsTrue(next());
  if (value < 0) throw PythonError{};
  return value;
}

std::string Arguments::text() {
  Py_ssize_t length;
  const char* characters = PyUnicode_AsUTF8AndSize(next(), &length);
  if (characters == nullptr) throw PythonError{};
  return std::string(characters, length);
}

Array Arguments::array() {
  PyObject* fields = next();
  Array array;
  if (fields == Py_None) return array;
  require(PyTuple_Check(fields) && PyTuple_Size(fields) == 4, "argument ", position_,
          " must be None or (address, dtype, sizes, strides)");
  PyObject* sizes = PyTuple_GetItem(fields, 2);
  PyObject* strides = PyTuple_GetItem(fields, 3);
  require(PyTuple_Check(sizes) && PyTuple_Size(sizes) <= Array::kMaxDims, "argument ", position_,
          " must have at most ", Array::kMaxDims, " dims");
  array.given = true;
  array.data = reinterpret_cast<void*>(to_integer(PyTuple_GetItem(fields, 0)));
  array.dtype = static_cast<DType>(to_integer(PyTuple_GetItem(fields, 1)));
  array.dims = static_cast<int>(PyTuple_Size(sizes));
  for (int dim = 0; dim < array.dims; ++dim) {
    array.size[dim] = to_integer(PyTuple_GetItem(sizes, dim));
    array.stride[dim] = to_integer(PyTuple_GetItem(strides, dim));
  }
  return array;
}

PyObject* call_translating_errors(Function function, Arguments args) {
  try {
    return function(args);
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "njt could not allocate a kernel's working memory");
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

bool add_to_module(const char* name, PyObject* (*entry)(PyObject*, PyObject* const*, Py_ssize_t)) {
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry));
  methods().insert(methods().begin(), {name, function, METH_FASTCALL, nullptr});
  return true;
}

}  // namespace njt

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT,
                               "njt._C",
                               "njt's CPU kernels.",
                               -1,
                               njt::methods().data(),
                               nullptr,
                               nullptr,
                               nullptr,
                               nullptr};
  return PyModule_Create(&module);
}
