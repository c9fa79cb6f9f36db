// Threads that share out numbered tasks. They end with the pool, so none is there at a fork.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/runtime.hpp"

namespace fqi {

class ThreadPool {
public:
    // The caller is thread 0. If the system refuses the others, it does their work.
    explicit ThreadPool(Index threads) : left_(threads) {
        workers_.reserve(threads - 1);
        try {
            for (Index thread = 1; thread < threads; ++thread)
                workers_.emplace_back([this, thread] { serve(thread); });
        } catch (const std::system_error&) {
        }
    }

    ~ThreadPool() {
        {
            const std::lock_guard guard(mutex_);
            stopping_ = true;
        }
        posted_.notify_all();
        for (std::thread& worker : workers_) worker.join();
    }

    Index size() const { return workers_.size() + 1; }

    // Runs task(i, thread) for each i below `count`, with denormals flushed, and waits for them.
    // A thread starts on the same tasks each time, whose data its cache may still hold.
    template <class Task>
    void for_each(Index count, const Task& task) {
        const FlushDenormals flush;
        if (workers_.empty()) {
            for (Index i = 0; i < count; ++i) task(i, 0);
            return;
        }
        std::unique_lock lock(mutex_);
        for (Index i = 0; i < size(); ++i)
            left_[i] = {count * i / size(), count * (i + 1) / size()};
        task_ = std::cref(task), unclaimed_ = count, unfinished_ = count;
        posted_.notify_all();
        work(0, lock);
        await(finished_, lock, [this] { return unfinished_ == 0; });
        if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    }

private:
    std::vector<std::thread> workers_;
    std::mutex mutex_;  // guards changes to all that follows
    std::condition_variable posted_, finished_;
    std::function<void(Index, Index)> task_;
    std::vector<Range> left_;  // each thread's unclaimed tasks
    std::atomic<Index> unclaimed_ = 0, unfinished_ = 0;
    std::atomic<bool> stopping_ = false;
    std::exception_ptr failure_;

    // Most waits are shorter than the waking of a sleeping thread, so stay awake for a moment.
    template <class Condition>
    static void await(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
                      const Condition& holds) {
        const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
        lock.unlock();
        while (!holds() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
        lock.lock();
        signal.wait(lock, holds);
    }

    void serve(Index thread) {
        const FlushDenormals flush;
        std::unique_lock lock(mutex_);
        while (!stopping_) {
            work(thread, lock);
            await(posted_, lock, [this] { return stopping_ || unclaimed_ > 0; });
        }
    }

    // The thread's own next task, or else the last of whichever has most left.
    Index claim(Index thread) {
        --unclaimed_;
        if (left_[thread].first < left_[thread].end) return left_[thread].first++;
        const auto has_fewer = [](Range a, Range b) { return a.end - a.first < b.end - b.first; };
        return --std::max_element(left_.begin(), left_.end(), has_fewer)->end;
    }

    void work(Index thread, std::unique_lock<std::mutex>& lock) {
        while (unclaimed_ > 0) {
            const Index mine = claim(thread);
            std::exception_ptr failure;
            lock.unlock();
            try {
                task_(mine, thread);
            } catch (...) {
                failure = std::current_exception();
            }
            lock.lock();
            if (failure) failure_ = failure;
            if (--unfinished_ == 0) finished_.notify_one();
        }
    }
};

}  // namespace fqi
