// Surviving a mapped weights file that is cut short, as `cp` does before it writes.
//
// A read past the new end raises SIGBUS, which would kill the process. Here it reads zeros instead,
// so the step ends, and the runtime then sees that the file has changed and discards the result.

#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <mutex>

namespace {

// Entries are reused and never freed, since the handler may be reading one.
struct Watched {
  std::atomic<int> descriptor{-1};
  struct stat opened;
  Watched* next;
};

std::atomic<Watched*> watched{nullptr};
std::mutex changing;
struct sigaction previous;
uintptr_t page_bytes;

const timespec& modified(const struct stat& file) {
#ifdef __APPLE__
  return file.st_mtimespec;
#else
  return file.st_mtim;
#endif
}

bool any_rewritten() {
  for (const Watched* file = watched; file; file = file->next) {
    struct stat now;
    if (fstat(file->descriptor, &now) != 0) continue;
    const timespec &before = modified(file->opened), &after = modified(now);
    if (now.st_size != file->opened.st_size || before.tv_sec != after.tv_sec ||
        before.tv_nsec != after.tv_nsec) {
      return true;
    }
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(info->si_addr) & -page_bytes);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  const bool mended = info->si_code == BUS_ADRERR && any_rewritten() &&
                      mmap(page, page_bytes, PROT_READ, flags, -1, 0) != MAP_FAILED;
  errno = saved_errno;
  if (mended) return;
  if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(number, info, context);
  sigaction(number, &previous, nullptr);
  raise(number);
}

void install_handler() {
  page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &previous);
}

Watched* find(int descriptor) {
  Watched* file = watched;
  while (file && file->descriptor != descriptor) file = file->next;
  return file;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void edgellm_watch_file(int descriptor) {
  const std::lock_guard lock(changing);
  if (!watched) install_handler();
  Watched* file = find(-1);
  if (!file) watched = file = new Watched{{-1}, {}, watched};
  if (fstat(descriptor, &file->opened) == 0) file->descriptor = descriptor;
}

// It takes no lock, since a garbage collector may call it at any time.
void edgellm_unwatch_file(int descriptor) {
  if (Watched* file = find(descriptor)) file->descriptor = -1;
}
}
#pragma GCC visibility pop
