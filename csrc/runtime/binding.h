// Defining the functions of njt._C on CPython's limited API:
//
//   NJT_FUNCTION(scale) {
//     const Array x = args.array();
//     args.finish();
//     without_gil([&] { NJT_CURRENT_ISA(scale)(x); });
//     return none();
//   }
//
// std::invalid_argument reaches Python as ValueError, std::bad_alloc as MemoryError, and any other
// exception as RuntimeError. List each function in njt/_C.pyi.
#pragma once

#include <Python.h>

#include <string>

#include "runtime/array.h"
#include "runtime/errors.h"

// In the headers of Python 3.12 and 3.13.0 these take no reference, even for the limited API
// of 3.10, where the object is not immortal and is soon freed. Return new_reference(Py_True) and so
// on.
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#undef Py_RETURN_RICHCOMPARE

namespace njt {

// The running interpreter does the counting, so it does not matter whose headers built the module.
inline PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

inline PyObject* none() { return new_reference(Py_None); }

// Thrown when a CPython call has already set the error.
struct PythonError {};

// Reads positional arguments from left to right.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : items_(items), count_(count) {}

  int64_t integer();
  int64_t item_bytes();  // The size of an element, for kernels that copy any dtype.
  double real();
  bool flag();
  std::string text();
  Array array();  // What native.array() returns: None, or (address, dtype, sizes, strides).
  Array optional_array() { return position_ < count_ ? array() : Array{}; }  // A last argument.
  void finish() const;

 private:
  PyObject* next();

  PyObject* const* items_;
  Py_ssize_t count_;
  Py_ssize_t position_ = 0;
};

// Lets other Python threads run meanwhile, so `work` must touch no Python object.
template <class Work>
void without_gil(Work work) {
  struct Released {
    PyThreadState* state = PyEval_SaveThread();
    ~Released() { PyEval_RestoreThread(state); }
  } released;
  work();
}

using Function = PyObject* (*)(Arguments&);

PyObject* call_translating_errors(Function function, Arguments args);
bool add_to_module(const char* name, PyObject* (*entry)(PyObject*, PyObject* const*, Py_ssize_t));

#define NJT_FUNCTION(name)                                                           \
  static PyObject* python_##name(Arguments& args);                                   \
  [[maybe_unused]] static const bool added_##name =                                  \
      add_to_module(#name, [](PyObject*, PyObject* const* items, Py_ssize_t count) { \
        return call_translating_errors(python_##name, Arguments(items, count));      \
      });                                                                            \
  static PyObject* python_##name(Arguments& args)

}  // namespace njt
