#include "runtime/parallel.h"

#include <atomic>
#include <exception>

#include "runtime/binding.h"

namespace njt {
namespace {

// The signature of torch_parallel_for in PyTorch's stable C interface. It returns 0 on success.
using TorchParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                     void (*run)(int64_t begin, int64_t end, void* context),
                                     void* context);
TorchParallelFor torch_parallel_for = nullptr;

struct Queue {
  int64_t items;
  void (*run)(void*, int64_t);
  void* context;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void drain() noexcept {
    try {
      for (int64_t item; !failed && (item = next++) < items;) run(context, item);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

}  // namespace

void run_work_queue(int64_t items, void (*run)(void*, int64_t), void* context) {
  Queue queue{items, run, context};
  if (items > 1 && torch_parallel_for != nullptr) {
    // PyTorch deals equal ranges, but items differ in cost: each thread ignores its range.
    const auto drain = [](int64_t, int64_t, void* shared) { static_cast<Queue*>(shared)->drain(); };
    if (torch_parallel_for(0, items, 1, drain, &queue) != 0) {
      throw std::runtime_error("PyTorch could not run njt's kernel on its threads");
    }
  } else {
    queue.drain();
  }
  if (queue.error) std::rethrow_exception(queue.error);
}

NJT_FUNCTION(set_parallel_for) {
  const int64_t address = args.integer();
  args.finish();
  torch_parallel_for = reinterpret_cast<TorchParallelFor>(address);
  return none();
}

}  // namespace njt
