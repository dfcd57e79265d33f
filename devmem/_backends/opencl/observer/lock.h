// The one lock over the observer's records.
//
// It is never held over a call of a driver or of Python. A driver may call back from one of its own threads
// while it holds a lock of its own, and Python may want the GIL. Either would deadlock.
#pragma once

#include <memory>
#include <mutex>

namespace observer {

// A record whose destructor calls the driver. If its last reference goes under the lock, it waits for the
// unlock.
struct DriverObject {
    DriverObject *next_dead = nullptr;
    virtual ~DriverObject() = default;
};

struct ThisThread {
    bool has_lock;
    DriverObject *dead;
    int devmem_calls;  // Above zero while devmem itself is calling OpenCL.
};

inline thread_local ThisThread this_thread;
// The observer's globals are never destroyed, as a driver's threads may call it while the process exits.
inline std::mutex &mutex = *new std::mutex;

class Locked {
  public:
    Locked() : thread(this_thread) {
        mutex.lock();
        thread.has_lock = true;
    }

    Locked(const Locked &) = delete;

    ~Locked() {
        thread.has_lock = false;
        mutex.unlock();
        while (DriverObject *dead = thread.dead) {
            thread.dead = dead->next_dead;
            delete dead;
        }
    }

  private:
    ThisThread &thread;
};

template <class T>
std::shared_ptr<T> share(T *object) {
    return std::shared_ptr<T>(object, [](T *dead) {
        ThisThread &thread = this_thread;
        if (!thread.has_lock) return delete dead;
        dead->next_dead = thread.dead;
        thread.dead = dead;
    });
}

}  // namespace observer
