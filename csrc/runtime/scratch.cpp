#include "runtime/scratch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "runtime/binding.h"

namespace njt {

void* thread_scratch(size_t bytes) {
  // Kept between calls, because faulting in fresh pages costs more than a small kernel does.
  thread_local std::unique_ptr<void, void (*)(void*)> memory(nullptr, std::free);
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    void* larger;
    if (posix_memalign(&larger, kCacheLine, bytes) != 0) throw std::bad_alloc();
    memory.reset(larger);
    capacity = bytes;
  }
  return memory.get();
}

NJT_FUNCTION(advise_huge_pages) {
  [[maybe_unused]] const uintptr_t address = args.integer();
  [[maybe_unused]] const uintptr_t bytes = args.integer();
  args.finish();
#ifdef MADV_HUGEPAGE
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  // Only advice: a system that declines it still gives working memory.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return none();
}

}  // namespace njt
