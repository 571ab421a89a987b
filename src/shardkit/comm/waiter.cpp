#include "shardkit/comm/waiter.h"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "shardkit/base/channel.h"
#include "shardkit/base/interrupt.h"

namespace shardkit::comm {
namespace {

/// Gloo's message without the place in its source and the advice that follows.
std::string gist_of(const std::exception& error) {
  std::string text = error.what();
  if (text.starts_with('[')) text.erase(0, text.find("] ") + 2);
  return text.substr(0, std::min(text.find('\n'), text.find(". ")));
}

}  // namespace

struct Waiter::Queue {
  struct Job {
    Works works;
    std::promise<void> done;
  };

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return closed || !jobs.empty(); });
      if (jobs.empty()) return;
      Job& job = jobs.front();
      lock.unlock();
      std::exception_ptr failure;
      for (const auto& work : job.works) {
        try {
          work->wait();
        } catch (...) {
          if (!failure) failure = std::current_exception();
        }
      }
      job.works.clear();
      lock.lock();
      std::promise<void> done = std::move(job.done);
      jobs.pop_front();
      failure ? done.set_exception(failure) : done.set_value();
      changed.notify_all();
    }
  }

  c10::intrusive_ptr<c10d::Backend> backend;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Job> jobs;
  bool closed = false;
};

Waiter::Waiter(c10::intrusive_ptr<c10d::Backend> backend, const Peers& everybody)
    : queue_(std::make_shared<Queue>()), roll_call_(everybody), process_(getpid()) {
  queue_->backend = std::move(backend);
  thread_ = std::make_unique<std::thread>([queue = queue_] { queue->serve(); });
}

Waiter::~Waiter() {
  if (process_ != getpid()) {
    // A forked child has none of the threads. Its copy of theirs keeps the queue alive.
    [[maybe_unused]] const std::thread* leaked = thread_.release();
    return;
  }
  std::unique_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_all();
  // What is still in flight either ends at once or waits for a rank that will never come.
  const bool idle =
      queue_->changed.wait_for(lock, 4 * kPollInterval, [&] { return queue_->jobs.empty(); });
  lock.unlock();
  idle ? thread_->join() : thread_->detach();
}

Waiter::Future Waiter::start(const std::function<Works(c10d::Backend&)>& post) {
  if (!broken_.empty()) throw PeerError(broken_);
  Queue::Job job;
  try {
    job.works = post(*queue_->backend);
  } catch (const std::exception& error) {
    break_off(gist_of(error));
  }
  Future future = job.done.get_future().share();
  const std::scoped_lock lock(queue_->mutex);
  queue_->jobs.push_back(std::move(job));
  queue_->changed.notify_all();
  return future;
}

void Waiter::wait(const Future& future) {
  if (!broken_.empty()) throw PeerError(broken_);
  for (int polls = 0; future.wait_for(kPollInterval) != std::future_status::ready; ++polls) {
    try {
      check_interrupt();
    } catch (...) {
      broken_ = "this rank was interrupted during an earlier exchange";
      throw;
    }
    // Short waits are usual, and must not load the store.
    if (polls >= 10 && roll_call_.has_begun()) break_off("");
  }
  try {
    future.get();
  } catch (const std::exception& error) {
    break_off(gist_of(error));
  }
}

void Waiter::break_off(const std::string& symptom) {
  broken_ = roll_call_.hold(symptom);
  throw PeerError(broken_);
}

}  // namespace shardkit::comm
