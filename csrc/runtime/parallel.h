// A work queue on PyTorch's threads. Borrowing them obeys torch.set_num_threads, works in
// DataLoader workers, and keeps a second OpenMP runtime out of the process.
#pragma once

#include <cstdint>

namespace njt {

void run_work_queue(int64_t items, void (*run)(void* context, int64_t item), void* context);

// Calls work(item) for each item in [0, items). A free thread takes the next item in order, so put
// the costliest first, and make each worth some microseconds. A single item runs on the calling
// thread. The first exception stops the queue and is thrown again here.
template <class Work>
void parallel_for(int64_t items, Work work) {
  run_work_queue(
      items, [](void* context, int64_t item) { (*static_cast<Work*>(context))(item); }, &work);
}

}  // namespace njt
